from afield_service.cli import main

main()
