from kbench.frontends.cli import main

main()
