from jobflow import Job, Part, RetryPolicy, Split
from shop.models import Order

WORD = "booked"
ONCE = RetryPolicy(retries=0)


def book(item):
    Order.objects.filter(name=item.data).update(booked=WORD)


async def book_async(item):
    await Order.objects.filter(name=item.data).aupdate(booked=WORD)


def split(item):
    lines = item.file.read_bytes().decode().split()
    return Split((Part(Order.objects.create(name=line).name) for line in lines), to="book")


JOBS = [
    Job("book", book, retry=ONCE, concurrency=4),
    Job("book async", book_async, retry=ONCE, concurrency=4),
    Job("book in a process", book, retry=ONCE, run_in="process"),
    Job("split", split, then="approve"),
    Job.manual("approve"),
]
