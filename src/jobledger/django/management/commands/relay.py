from jobledger.django.management.forwarding import ForwardingCommand


class Command(ForwardingCommand):
    help = "Run the project's jobs."
    prefix = ("relay",)
