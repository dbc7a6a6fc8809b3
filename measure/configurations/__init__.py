"""Measures several configurations, or several starts of one, into a folder."""
