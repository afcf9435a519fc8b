from jobledger.django.management.passing import PassingCommand


class Command(PassingCommand):
    help = "Run the project's jobs."
    prefix = ("relay",)
