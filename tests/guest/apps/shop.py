"""The worker's side of tests/guest/shop.py."""

from celery import signals

from queuety_celery import Queuety
from tests.guest import shop
from tests.guest.support import make_app

app = make_app("shop", task_cls=shop.ShopTask)
queuety = Queuety(app)

shop.add_tasks(app)
shop.connect([*shop.PUBLISHING, *shop.WORKING, shop.worker_process_init])
shop.set_at_import.set(True)


@signals.worker_ready.connect
def replace_processes_promptly(sender, **_):
    """Celery itself often takes five seconds to notice that a pool's only process has retired."""
    if app.conf.worker_max_tasks_per_child:
        sender.timer.call_repeatedly(0.05, sender.pool.maintain_pool)
