"""Raised with each release. `preflight --version`, every report and the wheel have this one."""

VERSION = "0.2.0"
