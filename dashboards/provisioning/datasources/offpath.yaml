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
      # Rates are taken over four times this, which must hold two scrapes of an emulated guest.
      timeInterval: 3s
