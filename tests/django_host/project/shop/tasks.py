from django.tasks import task


@task
def add(a, b):
    return a + b


@task(takes_context=True, queue_name="mail", priority=5)
async def attempt(context):
    return context.attempt


@task
def divide(a, b):
    return a / b


@task
def connect(url):
    raise OSError(url)
