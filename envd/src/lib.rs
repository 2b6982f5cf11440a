//! The guest's init and E2B agent.
