"""IPython and JupyterLab integration. All use of ipykernel's private API is in this package, each with a fallback."""
