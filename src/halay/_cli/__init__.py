"""The `halay` command. Each subcommand is a module with `main(arguments) -> int`."""
