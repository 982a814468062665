"""The papers' figures and tables: one folder for each paper, one module for each figure."""
