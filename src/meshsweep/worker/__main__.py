from meshsweep.worker.node import main

main()
