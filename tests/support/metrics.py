"""Reads Prometheus's text format."""

import re
import urllib.request


class Page:
    def __init__(self, url):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            self.text = response.read().decode()
        lines = re.findall(r"^offpath_(\w+)\{(.*)\} (\S+)$", self.text, re.MULTILINE)
        assert len(lines) == len(re.findall(r"^[^#]", self.text, re.MULTILINE))
        assert len({line[:2] for line in lines}) == len(lines), "a series appears twice"
        self.samples = [(name, _labels(labels), float(value)) for name, labels, value in lines]

    def sum(self, metric, **wanted):
        """None if no series matches."""
        found = [
            value
            for name, labels, value in self.samples
            if name == metric and wanted.items() <= labels.items()
        ]
        return sum(found) if found else None


def _labels(text):
    pairs = re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', text)
    return {name: re.sub(r"\\(.)", r"\1", value) for name, value in pairs}
