from asctool.cli.program.main import main

main()
