#!/bin/sh
# Install kbench as a user would, from a wheel and from a git URL (so from the last commit), and
# judge a bundled solution with each, outside the checkout.
#
#     tests/install.sh PYTHON
#
# Each new environment borrows its dependencies from PYTHON's, so torch is not installed again.
set -eu

python=$("$1" -c 'import sys; print(sys.executable)')
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'for kbench in "$work"/*/bin/kbench; do "$kbench" stop || :; done; rm -rf "$work"' EXIT
chmod 755 "$work" # The sandbox's user reads the installed packages.
cd "$work"
unset PYTHONPATH KBENCH_RUNS

packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

try() {
    "$python" -m venv --without-pip "$1"
    "$python" -m pip --python "$1/bin/python" --disable-pip-version-check \
        install --quiet --no-deps "$2"
    installed=$(packages "$1/bin/python")
    # A folder named in a .pth file brings no .pth files of its own, so no editable kbench.
    packages "$python" >"$installed/borrowed.pth"
    "$1/bin/python" -c 'import kbench, sys; assert kbench.__file__.startswith(sys.prefix)'
    mkdir -p "$1-solutions/add_rmsnorm"
    cp -r "$installed/kbench/_data/solutions/add_rmsnorm/cpu" "$1-solutions/add_rmsnorm"
    "$1/bin/kbench" submit --device cpu --runs "$1-runs" "$1-solutions/add_rmsnorm/cpu/solution.py"
    "$1/bin/kbench" leaderboard --stored --runs "$1-runs" --out "$1-site"
}

"$python" -m pip --disable-pip-version-check wheel --quiet --no-deps --wheel-dir dist "$checkout"
try wheel dist/*.whl
try git "git+file://$checkout"

# A new repository, in which the workflow's own commands must fail a slower change.
mkdir repository && cd repository
PATH=$work/wheel/bin:$PATH
commit() { git add . && git -c user.name=test -c user.email=test@example.invalid commit -qm test; }
git init -q && kbench init && commit
sed -i 's/return \(kernels.*\)/return [\1 for _ in range(8)][0]/' solutions/*/*/solution.py
commit
code=0
python "$checkout/tests/leaderboard/workflow.py" .github/workflows/kbench.yml gate >../log || code=$?
cat ../log
[ "$code" = 1 ]
grep -q '^slower swiglu/fused' ../log
echo "The wheel and the git URL each judged a bundled solution, and a new repository's gate works."
