from aida_cli.local.stack import supervise_services

supervise_services()
