from django.db import transaction
from django.http import HttpResponse
from django.urls import path

from jobflow.django import submit
from shop.models import Order


@transaction.atomic
def upload(request):
    Order.objects.create(name="stack")
    file = request.FILES["file"]
    return HttpResponse(submit("split", files={file.name: file}).id)


urlpatterns = [path("upload", upload)]
