"""Runs functions and models: finds or makes the plan for a call, and keeps the order of calls."""
