# Gates pull requests, and publishes the leaderboard from the default branch. To set it up:
#
# 1. Add a runner with the labels self-hosted and gpu, with kbench on its PATH. Strangers' kernels
#    reach its GPU driver, so make it a disposable machine that holds no credentials.
# 2. In Settings, Environments, create "gpu" and give it required reviewers. Without that,
#    GitHub creates it with no protection.
# 3. In Settings, Actions, General, require approval for all external contributors. A pull request
#    runs its own workflows and problems: read its changes to .github/ and problems/ first.
# 4. In Settings, Pages, set the source to GitHub Actions.
name: kbench

on:
  push:
  pull_request:
    paths: ["problems/**", "solutions/**"]
  workflow_dispatch:

permissions: {}

concurrency:
  group: kbench-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  gate:
    if: github.event_name == 'pull_request'
    runs-on: [self-hosted, gpu]
    environment: gpu
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - name: Check out the pull request, merged into its base
        uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false
      - run: kbench doctor
      - name: Judge it against its base
        run: |
          # The log quotes solutions, which must not be read as commands to the runner.
          resume=$(head -c 24 /dev/urandom | sha256sum | cut -c 1-32)
          echo "::stop-commands::$resume"
          trap 'echo "::$resume::"' EXIT
          kbench leaderboard --against HEAD^ --strict \
            --runs "$RUNNER_TEMP/runs" --out "$RUNNER_TEMP/site" 2>&1
      - name: Write the job summary
        if: ${{ !cancelled() }}
        run: cat "$RUNNER_TEMP/site/summary.md" >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: site
          path: ${{ runner.temp }}/site

  judge:
    if: github.ref == format('refs/heads/{0}', github.event.repository.default_branch)
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Restore earlier verdicts
        uses: actions/cache@v4
        with:
          path: runs
          key: kbench-runs-${{ github.run_id }}
          restore-keys: kbench-runs-
      - run: kbench doctor
      - name: Judge what is new or changed
        run: |
          resume=$(head -c 24 /dev/urandom | sha256sum | cut -c 1-32)
          echo "::stop-commands::$resume"
          trap 'echo "::$resume::"' EXIT
          kbench leaderboard --out "$RUNNER_TEMP/site" 2>&1
      - name: Write the job summary
        if: ${{ !cancelled() }}
        run: cat "$RUNNER_TEMP/site/summary.md" >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-pages-artifact@v4
        with:
          path: ${{ runner.temp }}/site

  # The only job that can write anything. It runs no solution, and not on the GPU runner.
  publish:
    needs: judge
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v4
