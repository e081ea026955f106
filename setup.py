"""Makes an editable install include the .pth file. Everything else is in pyproject.toml."""

from setuptools import Distribution, setup


class WithDataFiles(Distribution):
    def has_data(self) -> bool:
        """An editable install leaves out the data files, and so the .pth file, unless this method exists."""
        return True


setup(distclass=WithDataFiles)
