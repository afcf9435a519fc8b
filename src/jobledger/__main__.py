from jobledger.cli import main

main(prog_name="jobledger")
