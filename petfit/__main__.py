from petfit.cli import main

main(prog_name="petfit")
