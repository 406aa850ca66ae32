from geomhooks.cli import main

main()
