from omnirt.cli.main import main

main()
