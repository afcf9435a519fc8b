from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = [
        migrations.CreateModel(
            "Item",
            [
                ("name", models.SlugField(primary_key=True, serialize=False)),
                ("stock", models.PositiveIntegerField()),
            ],
        ),
        migrations.CreateModel(
            "Order",
            [
                (
                    "id",
                    models.BigAutoField("ID", auto_created=True, primary_key=True, serialize=False),
                ),
                ("item", models.ForeignKey("shop.Item", models.PROTECT)),
                ("email", models.EmailField(max_length=254)),
                ("shipped", models.BooleanField(default=False)),
            ],
        ),
    ]
