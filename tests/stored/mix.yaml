sources:
  - path: dataset.json
    images: images
    drop: [cow]
    rename: {dog: hound}
