"""Our estimators and foreign ones behind one interface, for ensembles to fit and query."""
