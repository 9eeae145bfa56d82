from citynav.cli.main import main

main()
