from django.db import models


class Order(models.Model):
    name = models.TextField()
    booked = models.TextField(default="")
