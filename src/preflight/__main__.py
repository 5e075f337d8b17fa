from preflight.cli.app import main

main()
