"""Self-contained HTML reports of a fit, a comparison or a study, and their matplotlib figures.

Functions named `plot_*` return a figure, and those named `render_*` return text for a page.
"""
