"""Seeded lifecycle calls on real VMs while daemons and VMMs are killed, the disk is filled and the store is broken.

The seed fixes what each worker and the injector choose, but not how they interleave.
"""
