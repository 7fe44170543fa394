from zoo_runner.cli import main

main()
