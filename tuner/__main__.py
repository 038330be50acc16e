from spectune.tuner.cli import main

main()
