from aida_cli.main import main

main()
