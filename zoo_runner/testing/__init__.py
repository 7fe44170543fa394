"""The conformance kit, which `zoo_core.testing` exports."""
