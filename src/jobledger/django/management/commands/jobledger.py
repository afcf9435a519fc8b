from jobledger.django.management.forwarding import ForwardingCommand


class Command(ForwardingCommand):
    help = "Run any jobledger command on the project's ledger."
