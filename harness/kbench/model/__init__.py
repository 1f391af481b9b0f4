"""Making a model ready to run, alike in the judge and in both runners."""
