from meshsweep.cli.main import main

main()
