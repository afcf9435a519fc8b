from django.contrib import admin
from django.urls import path
from shop import views

from jobledger.django import dashboard

urlpatterns = [
    path("orders/<slug:name>/", views.order),
    path("jobs/", dashboard()),
    path("admin/", admin.site.urls),
]
