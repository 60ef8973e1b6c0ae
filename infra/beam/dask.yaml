# Prepare on a Dask cluster of your own. Add `extends:` with your own recipe.
# Each worker needs this version of keystitch and the keys of the object store. Start them with --nthreads 1.
# Dask runs whatever it is sent, so use TLS. The client takes its files from Dask's configuration, or from
# DASK_DISTRIBUTED__COMM__TLS__CA_FILE, DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT and ..._CLIENT__KEY.
beam_options:
  - --runner=DaskRunner
  - --dask_client_address=tls://dask-scheduler:8786
