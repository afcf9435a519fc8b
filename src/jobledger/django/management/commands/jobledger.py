from jobledger.django.management.passing import PassingCommand


class Command(PassingCommand):
    help = "Run any jobledger command on the project's ledger."
