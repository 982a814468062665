"""Clients that check every reply, while the processes of an app are killed."""

import http.client
import os
import re
import signal
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from itertools import count

from harness import eventually, is_running
from offpath import installation

#: Below the routes' deadline of 5 s, so a request that is only ended by its deadline is a hang.
HANG_S = 4


class Shopper:
    """Goes through every function of the shop, and checks that each reply is its own."""

    def __init__(self, number):
        self.number, self.turns = number, count(1)

    def visit(self, ask):
        turn = next(self.turns)
        quantity, session = turn % 900 + 1, f"{self.number}-{turn}"
        cookie = {"Cookie": f"shop_session-id={session}"}
        assert ask("/cart", f"product_id=MUG&quantity={quantity}", cookie, 303) == ""
        assert "<h1>Brass fountain pen</h1>" in ask("/product/PEN", None, cookie, 200)
        form = (
            f"email={session}@x&street_address=s&zip_code=z&city=c&country=c"
            "&credit_card_number=4242424242424242"
            "&credit_card_expiration_month=1&credit_card_expiration_year=2099"
        )
        receipt = ask("/cart/checkout", form, cookie, 200)
        assert f" for {session}@x." in receipt
        assert re.findall(r"× (\d+)", receipt) == [str(quantity)]


class Relayer(Shopper):
    def visit(self, ask):
        text = f"{self.number}-{next(self.turns)} " * 500
        assert ask("/front/relay?side,back,side", text, {}, 200) == text


class RefusedError(Exception):
    pass


class Load:
    def __init__(self, app, visitor, clients=6, hang_s=HANG_S):
        self.app, self.visitor, self.hang_s = app, visitor, hang_s
        self.outcomes, self.faults, self.stop = Counter(), [], threading.Event()
        self.visits = []
        #: When the latest visit that went well began, by client.
        self.good = dict.fromkeys(range(clients), 0.0)

    def client(self, number):
        visitor = self.visitor(number)
        with closing(self.app.connect(self.hang_s)) as connection:

            def ask(path, body, headers, status):
                connection.request("GET" if body is None else "POST", path, body, headers)
                response = connection.getresponse()
                text = response.read().decode()
                # A restarted cart service has forgotten its carts.
                if response.status in {502, 503} or "cart is empty" in text:
                    raise RefusedError
                assert response.status == status, text
                return text

            while not self.stop.is_set():
                began = time.monotonic()
                try:
                    visitor.visit(ask)
                    self.visits.append((began, time.monotonic()))
                    self.good[number] = began
                except (RefusedError, ConnectionError, http.client.IncompleteRead):
                    connection.close()
                except Exception as error:
                    self.faults.append(repr(error))
                    return

    @contextmanager
    def running(self, path=None, seconds=100):
        """With wrk on `path` besides."""
        threads = [threading.Thread(target=self.client, args=[number]) for number in self.good]
        with ExitStack() as cleanup:
            if path:
                url = f"http://{self.app.address}{path}"
                command = [installation.which("wrk"), "-t1", "-c40", f"-d{seconds}", url]
                wrk = cleanup.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
                cleanup.callback(wrk.terminate)
            try:
                for thread in threads:
                    thread.start()
                yield self
            finally:
                self.stop.set()
                for thread in threads:
                    thread.join()
        assert self.faults == []

    def await_service(self, seconds):
        """Until every client has made a visit that went well. Returns how soon the first ended."""
        since = time.monotonic()
        self.visits.clear()
        eventually(lambda: self.faults or min(self.good.values()) > since, seconds)
        assert self.faults == []
        return min(ended for began, ended in self.visits if began > since) - since


def kill_here(pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_running, pids)))


def kill_each(app, load, groups, within=20, kill=kill_here, restarted=set):
    """`restarted` gives those that are to start again when a group is killed."""
    load.await_service(max(within, 20))
    for names in groups:
        print("killing", names)
        before, killed = app.pids(), time.monotonic()
        kill([before[name] for name in names])
        load.await_service(within - (time.monotonic() - killed))
        eventually(lambda: app.status()["ready"], max(within, 20))
        after = app.pids()
        assert {name for name in after if after[name] != before[name]} == restarted(names)
