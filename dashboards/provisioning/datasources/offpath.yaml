apiVersion: 1

datasources:
  - name: Offpath
    uid: offpath
    type: prometheus
    access: proxy
    url: ${OFFPATH_PROMETHEUS}
    editable: false
    jsonData:
      httpMethod: POST
      # The scrape interval.
      timeInterval: 1s
