"""Notices that training has hung."""
