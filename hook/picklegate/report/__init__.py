"""Render a report as text, JSON, SARIF, Markdown or GitHub workflow commands."""
