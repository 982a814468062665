import re
from urllib.parse import urlencode

import pytest

from example_apps import ORDER, total
from harness import App
from offpath.lab import Lab, fstack
from offpath.targets import Local
from offpath_experiments.nadino import boutique


@pytest.fixture(scope="module")
def app(stage):
    with App(stage, stage.example("boutique")) as app:
        yield app
        app.assert_idle()


class Browser:
    def __init__(self, app):
        self.app, self.cookies = app, {}

    def open(self, path, form=None, status=200):
        cookies = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        response = self.app.request(path, form and urlencode(form), {"Cookie": cookies})
        assert response.status == status, response.body
        self.cookies |= dict(re.findall(r"^([\w-]+)=(\w+)", response.getheader("Set-Cookie", "")))
        return response.body.decode()

    def add(self, product, quantity, status=303):
        return self.open("/cart", {"product_id": product, "quantity": quantity}, status)


@pytest.fixture
def browser(app):
    return Browser(app)


def test_ten_processes_on_two_nodes(app):
    functions = [it for it in app.status()["processes"] if it["role"] == "function"]
    assert len({function["pid"] for function in functions}) == 10
    first = {function["name"] for function in functions if function["node"] == "worker1"}
    assert first == {"frontend", "checkout", "recommendation"}


def test_the_home_page_is_a_real_page(browser):
    page = browser.open("/")
    assert len(page.encode()) >= 4096
    assert page.count("<article") == 12
    assert "$54.90" in page


# Three mugs at $12.99 and a lamp at $64.75; shipping is $6.50 and $0.75 for each further item.
# Each unit price is converted and rounded first: at 0.92, 3 × 11.95 + 59.57 + 8.05, and at 150,
# 3 × 1949 + 9713 + 1313.
@pytest.mark.parametrize(
    ("currency", "due"), [("USD", "$112.47"), ("eur", "€103.47"), ("JPY", "¥16873")]
)
def test_the_total_is_right_for_a_known_cart(browser, currency, due):
    browser.add("MUG", 1)
    browser.add("LAMP", 1)
    browser.add("mug", 2)
    browser.open("/setCurrency", {"currency_code": currency}, 303)
    assert "You have 3 in your cart" in browser.open("/product/MUG")
    assert total(browser.open("/cart")) == due
    assert total(browser.open("/cart/checkout", ORDER)) == due
    assert "It is empty" in browser.open("/cart")


def test_carts_are_separate(app, browser):
    browser.add("PEN", 2)
    assert "Cart (2)" in browser.open("/")
    assert "It is empty" in Browser(app).open("/cart")


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"credit_card_number": "4242424242424241"}, 402, "not a valid card"),
        ({"credit_card_expiration_year": "2001"}, 402, "expired"),
        ({"credit_card_expiration_month": "13"}, 400, "month"),
        ({"city": ""}, 400, "city"),
    ],
)
def test_a_refused_order_keeps_the_cart(browser, change, status, cause):
    browser.add("PEN", 1)
    assert cause in browser.open("/cart/checkout", ORDER | change, status)
    assert total(browser.open("/cart")) == "$48.50"


def test_bad_input_is_refused_with_its_cause(browser):
    assert "no such product" in browser.open("/product/NOTHING", status=404)
    assert "no such product" in browser.add("NOTHING", 1, 404)
    assert "whole number" in browser.add("PEN", -1, 400)
    assert "1 to 999" in browser.add("PEN", 1000, 400)
    assert "currency" in browser.open("/setCurrency", {"currency_code": "XXX"}, 400)
    assert "empty" in browser.open("/cart/checkout", ORDER, 400)


def test_a_shopper_s_text_stays_text(browser):
    browser.add("PEN", 1)
    page = browser.open("/cart/checkout", ORDER | {"email": "<script>@x"})
    assert "&#60;script&#62;@x" in page


@pytest.mark.root
def test_every_series_of_the_experiments_runs_the_same_shop(tmp_path):
    with Local(tmp_path) as target, fstack.Rig(target) as rig:
        for series, service in boutique.deploy(Lab(target, {}, 1, print), rig).items():
            rig.turn(service)
            for form in boutique.CART:
                assert target.fetch(f"{service.url}/cart", boutique.SHOPPER, form).status == 303
            page = target.fetch(f"{service.url}/cart/checkout", boutique.SHOPPER, urlencode(ORDER))
            assert total(page.body.decode()) == "$98.73", series
