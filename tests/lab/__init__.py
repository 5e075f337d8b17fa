"""Test clusters: namespaces with a real sshd each, and stand-ins at the operating system's boundary."""
