from threatscope.cli.main import main

main()
