"""The study's figures. Call these inside `report.style.plot_style`."""
