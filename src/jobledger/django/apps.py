from importlib import import_module

from django.apps import AppConfig, apps
from django.core import checks
from django.db.models.signals import pre_migrate
from django.utils.module_loading import module_has_submodule


class LedgerConfig(AppConfig):
    name = "jobledger.django"
    label = "jobledger"

    def ready(self) -> None:
        from jobledger.django import checks as own_checks
        from jobledger.django import configuration, project

        pre_migrate.connect(project.migrate, sender=self)
        checks.register(own_checks.check_database)
        checks.register(own_checks.check_routers)
        project.ledger.include("jobledger.django.setup")
        names = configuration.read_setting().get("modules")
        modules = [import_module(name) for name in (_tasks_modules() if names is None else names)]
        if own_checks.has_ledger_backend():
            import_module("jobledger.django.backend").declare_tasks_in(modules)


def _tasks_modules() -> list[str]:
    configs = apps.get_app_configs()
    return [f"{each.name}.tasks" for each in configs if module_has_submodule(each.module, "tasks")]
