from picklegate.cli import launch

launch()
