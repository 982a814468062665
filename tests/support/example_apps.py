"""What tests send to the example apps, and the answers that they expect."""

import re

ORDER = {
    "email": "someone@example.com",
    "street_address": "1 Sample Street",
    "zip_code": "00000",
    "city": "Sampleton",
    "country": "Nowhere",
    "credit_card_number": "4242-4242-4242-4242",
    "credit_card_expiration_month": "12",
    "credit_card_expiration_year": "2099",
}


def total(page):
    return re.search(r'id="total">([^<]+)', page)[1]


def page(number, tag="0000"):
    return f"Hello from page {number} of lambda {tag}.\n"


def grey(image):
    pixels = zip(image[0::4], image[1::4], image[2::4], strict=True)
    return bytes((77 * red + 150 * green + 29 * blue + 128) >> 8 for red, green, blue in pixels)
