import re

from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.core import mail
from django.test import Client, TestCase, TransactionTestCase

from jobledger.django import ledger
from jobledger.testing import advance, drain, submitted
from shop.models import Item, Order


class Ordering:
    def order(self, stock):
        Item.objects.create(name="tea", stock=stock)
        self.assertEqual(submitted(ledger), [])
        response = self.client.post("/orders/tea/", {"email": "buyer@example.com"})
        return ledger.job(response.json()["job"])


class ShippingTests(Ordering, TestCase):
    def test_an_order_is_shipped_and_announced(self):
        job = self.order(stock=3)
        drain(ledger)
        self.assertEqual(job.result(), 2)
        self.assertEqual([each.subject for each in mail.outbox], ["Your tea is on its way"])

    def test_an_order_waits_for_stock(self):
        self.order(stock=0)
        drain(ledger)
        self.assertFalse(Order.objects.get().shipped)
        Item.objects.update(stock=1)
        advance(ledger, 3600)
        drain(ledger)
        self.assertTrue(Order.objects.get().shipped)


class RelayTests(Ordering, TransactionTestCase):
    def test_a_relay_ships_it(self):
        with ledger.relay():
            self.assertEqual(self.order(stock=1).result(timeout=30), 0)

    def test_only_superusers_repair_jobs_and_under_their_names(self):
        job, client = self.order(stock=1), Client(enforce_csrf_checks=True)
        self.assertRedirects(client.get("/jobs/"), "/admin/login/?next=/jobs/")
        client.force_login(User.objects.create_user("customer"))
        self.assertEqual(client.get("/jobs/").status_code, 403)

        client.force_login(User.objects.create_user("packer", is_staff=True))
        self.assertNotContains(client.get(f"/jobs/jobs/{job.id}"), "order_id")
        self.assertEqual(client.get("/jobs/repairs/cancel", {"subject": job.id}).status_code, 403)

        client.force_login(User.objects.create_superuser("clerk"))
        self.assertContains(client.get(f"/jobs/jobs/{job.id}"), "order_id")
        self.async_client.cookies = client.cookies
        self.assertContains(async_to_sync(self.async_client.get)("/jobs/"), "clerk")
        style = client.get("/jobs/static/style.css")
        self.assertEqual(style["Content-Type"], "text/css; charset=utf-8")
        page = client.get("/jobs/repairs/cancel", {"subject": job.id}).text
        action, csrf = re.search(
            r'action="(/jobs/repairs[^"]+)".*?"csrf" value="(\w+)', page, re.S
        ).groups()
        form = "application/x-www-form-urlencoded"
        self.assertEqual(client.post(action, "csrf=forged", form).status_code, 403)
        self.assertContains(client.post(action, f"csrf={csrf}", form, follow=True), "cancelled.")
        self.assertEqual([row.who for row in ledger.admin.audit()], ["clerk (dashboard)"])
