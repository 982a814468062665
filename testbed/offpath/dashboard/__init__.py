"""Prometheus and Grafana, provisioned from `dashboards/` and the experiments' definitions."""
